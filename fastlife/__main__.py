from fastlife.cli import main

main()
