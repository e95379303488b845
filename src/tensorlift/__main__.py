from tensorlift._cli import main

main()
