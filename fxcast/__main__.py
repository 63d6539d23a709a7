from fxcast.cli import main

main()
