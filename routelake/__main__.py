from routelake.cli import main

main()
