# ZeRO-3, with the optimiser's state and the weights in main memory.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true
  offload_optimizer_device: cpu
  offload_param_device: cpu
  deepspeed_multinode_launcher: standard
mixed_precision: bf16
num_machines: 1
num_processes: 8
