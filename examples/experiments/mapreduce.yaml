# How much sooner do jobs get their last shard placed, if they may widen into idle room?
cell:
  groups:
    - {count: 150, cpu: 8, memory: 32Gi}
    - {count: 50, cpu: 16, memory: 64Gi}
  prefill: {count: 600, cpu: 1, memory: 4Gi}
  failures: {interarrival: 30m, duration: 10m}
workloads:
  mapreduce: {interarrival: 60s, tasks: 200, duration: 60s, cpu: 1, memory: 2Gi, hints: {workers: 20}}
  service: {interarrival: 120s, tasks: 5, duration: 1h, cpu: 2, memory: 8Gi, kind: service}
schedulers:
  mapreduce: {policy: ../mapreduce.py:MapReduce}
  service: {policy: service, job_time: 5s}
patience: endless
duration: 8h
seeds: 10
sweep:
  schedulers.mapreduce.options.widen: [none, relative, capped, max]
