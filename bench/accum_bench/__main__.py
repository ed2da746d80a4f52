from accum_bench.cli import main

main()
