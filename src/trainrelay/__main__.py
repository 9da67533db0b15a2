from trainrelay.cli.app import main

main()
