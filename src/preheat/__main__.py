from preheat._cli import main

main()
