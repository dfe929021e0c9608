from nexus_bench.cli import main

main(prog_name="nexus-bench")
