from hotrows_server._cli import main

main()
