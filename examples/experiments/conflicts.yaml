# Eight batch replicas and a slow service scheduler, on mixed sizes at 85% load. How do home machines
# trade packing for fewer conflicts? Its tasks are short, so that it can also run with --live.
cell: {machines: 500, cpu: 8, memory: 32Gi}
workloads:
  batch:
    interarrival: 50ms
    tasks: 5
    duration: 23.7s
    cpu: {choice: [0.5, 1, 2, 4], weights: [4, 3, 2, 1]}
    memory: {choice: [2Gi, 4Gi, 8Gi], weights: [2, 2, 1]}
  service:
    interarrival: 8s
    tasks: 10
    duration: 40s
    cpu: {choice: [1, 2, 4]}
    memory: {choice: [2Gi, 4Gi, 8Gi]}
schedulers:
  batch: {policy: batch, replicas: 8, job_time: 0.1s}
  service: {policy: service, job_time: 5s}
sample: 256
repair: true
duration: 5m
warmup: 80s
seeds: 3
sweep:
  home_bias: [0, 0.1, 1]
