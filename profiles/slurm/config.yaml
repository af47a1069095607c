# snakemake --profile profiles/slurm --config device=nvidia-h200
#
# profiles/default/config.yaml applies too. It has the retries, and wins where both set a key.
executor: slurm
jobs: 32 # Slurm jobs at a time
latency-wait: 60 # seconds for a file written on a node to show on the submitting host

# One Slurm job takes an op through all its rules, on one GPU: a job costs seconds to start, and most rules take less.
groups: [spec=op, write=op, run=op, validate=op, tune=op, benchmark=op, targets=op, baselines=op, select=op, compare=op]
# The most that one Slurm job asks for, which is four rules side by side.
cores: 4
resources:
  mem_mb: 48000

# For each rule. A Slurm job asks for the sum of its rules' times, counting those side by side once.
default-resources:
  gres: "'gpu:1'" # or gpu:h200:1. Unlike `gpu`, it is not summed: the rules of a job share the GPU
  mem_mb: 12000 # above kernelmill's limit for a kernel, so that the kernel is ended and not the job
  runtime: 2 # minutes
  # slurm_partition: gpu
  # slurm_account: mine
set-resources:
  environment: {runtime: 10}
  validate: {runtime: 10}
  tune: {runtime: 15}
  benchmark: {runtime: 5}
  targets: {runtime: 10}
  baselines: {runtime: 15}
  select: {runtime: 15}
  compare: {runtime: 15}

slurm-requeue: true # after preemption or the loss of a node
slurm-status-command: squeue # sacct hangs on a cluster without slurmdbd
slurm-init-seconds-before-status-checks: 10
