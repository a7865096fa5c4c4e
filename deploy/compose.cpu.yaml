# This file runs the server without a GPU. `make up GPU=0` adds it.
services:
  hotrows:
    command: [serve, --device, cpu]
    deploy: !reset null
