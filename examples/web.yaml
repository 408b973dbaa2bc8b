# A service that can be updated and drained without dropping a request:
#     cellsched submit examples/web.yaml --wait
#     cellsched proxy web --listen 8080 &
#     curl localhost:8080
# Change VERSION and submit it again to see it roll.
name: web
kind: service
count: 3
command: echo "version $VERSION" > index.html && exec python3 -m http.server $PORT_HTTP --bind $CELLSCHED_ADDRESS
env: {VERSION: 1}
resources: {cpu: 250m, memory: 64Mi}
ports: [http]
health: {http: /}
update: {max_unavailable: 1, deadline: 2m}
