from tunecli.cli.main import main

main()
