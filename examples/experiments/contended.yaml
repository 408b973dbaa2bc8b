# Short and contended enough to run in real time too: cellsched compare contended.yaml --live
cell: {machines: 100, cpu: 4, memory: 16Gi, prefill: {count: 40, cpu: 1, memory: 4Gi}}
workloads:
  batch: {interarrival: 100ms, tasks: 4, duration: 4s, cpu: 1, memory: 2Gi}
schedulers:
  batch: {policy: random-fit, replicas: 4, job_time: 200ms, task_time: 5ms}
duration: 40s
warmup: 10s
seeds: 6
