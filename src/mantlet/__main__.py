from mantlet.cli import main

main()
