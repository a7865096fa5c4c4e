from hotrows_server._cli.main import main

main()
