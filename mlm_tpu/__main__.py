from mlm_tpu.cli.app import main

main()
