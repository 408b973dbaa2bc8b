# For `cellsched pack`: how much of a GPU cell can each policy fill with shared and whole devices?
cell:
  groups:
    - {count: 60, cpu: 64, memory: 512Gi, gpus: 8}
    - {count: 40, cpu: 32, memory: 128Gi, gpus: 2}
workloads:
  inference:
    scheduler: batch
    interarrival: 2s
    duration: 1h
    cpu: {choice: [1, 2, 6]}
    memory: 8Gi
    gpu: {choice: [0.15, 0.3, 0.45, 0.6, 0.8]}
  training:
    scheduler: batch
    interarrival: 10s
    duration: 4h
    cpu: {choice: [8, 16]}
    memory: 48Gi
    gpu: {choice: [1, 2, 4], weights: [6, 2, 1]}
  preparation: {scheduler: batch, interarrival: 40s, duration: 20m, cpu: 12, memory: 32Gi}
schedulers: {batch: {}}
duration: 30m
seeds: 5
sweep:
  policy: [random-fit, service, batch]
