# The four ways to commit: by fit or by version, claim by claim or all at once.
cell: {machines: 1000, cpu: 4, memory: 16Gi, prefill: {count: 1200, cpu: 1, memory: 4Gi}}
workloads:
  batch: {interarrival: 4s, tasks: 10, duration: 300s, cpu: 1, memory: 2Gi}
  service: {interarrival: 120s, tasks: 10, duration: 2h, cpu: 1, memory: 4Gi}
schedulers:
  batch: {policy: random-fit, job_time: 0.1s, task_time: 5ms}
  service: {policy: random-fit, job_time: 10s, task_time: 5ms}
duration: 24h
seeds: 10
sweep:
  schedulers.service.job_time: [0.1s, 1s, 10s, 60s]
  conflicts: [fit, version]
  commit: [incremental, atomic]
