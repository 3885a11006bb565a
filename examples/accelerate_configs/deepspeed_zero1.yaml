# Shards the optimiser's state.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 1
  deepspeed_multinode_launcher: standard
mixed_precision: bf16
num_machines: 1
num_processes: 8
