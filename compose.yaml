# A whole cell in containers. docs/operating.md says how to start it, and how far it has been tried.
name: cellsched

x-cellsched: &cellsched
  build: .
  restart: unless-stopped
  environment: &database
    CELLSCHED_DATABASE_URL: postgresql://cellsched@postgres/cellsched
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env, to the output of openssl rand -hex 32}
  networks: [database]
  depends_on:
    migrate: {condition: service_completed_successfully}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: cellsched
      POSTGRES_DB: cellsched
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env, to the output of openssl rand -hex 32}
    networks: [database]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, which is closed while the image sets the database up.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, cellsched]
      interval: 2s
      retries: 60

  migrate:
    <<: *cellsched
    restart: "no"
    command:
      - sh
      - -c
      - cellsched db upgrade && cellsched token create agent --role agent --from-env AGENT_TOKEN --replace
    environment:
      <<: *database
      AGENT_TOKEN: ${AGENT_TOKEN:?set it in .env, to the output of openssl rand -hex 32}
    depends_on:
      postgres: {condition: service_healthy}

  server:
    <<: *cellsched
    # Plain HTTP reaches only the agent's container, and loopback through Docker's port proxy.
    command: [cellsched, server, --listen, "0.0.0.0:7460", --behind-proxy]
    environment:
      <<: *database
      CELLSCHED_SECRET_KEY: ${SECRET_KEY:?set it in .env, to the output of openssl rand -hex 32}
    networks: [database, api]
    ports: ["127.0.0.1:7460:7460"]

  batch:
    <<: *cellsched
    command: [cellsched, scheduler, run, batch]

  service:
    <<: *cellsched
    command: [cellsched, scheduler, run, service]

  # Tasks run in this container. It has no database credentials, and no route to the database.
  agent:
    <<: *cellsched
    # Without --as-unit, the agent's exit would kill its tasks at once. Docker's `init` cannot
    # replace it, since the agent needs its cgroup to itself.
    stop_grace_period: 6m
    command: [cellsched, agent, --as-unit, --name, compose, --state-dir, /var/lib/cellsched-agent]
    environment:
      CELLSCHED_URL: http://server:7460
      CELLSCHED_TOKEN: ${AGENT_TOKEN:?set it in .env, to the output of openssl rand -hex 32}
    user: root
    # Only so that it may write its own cgroup. Tasks run as `nobody` unless a token says otherwise.
    privileged: true
    cgroup: private
    networks: [api]
    volumes: ["agent:/var/lib/cellsched-agent"]

networks:
  api:
  database: {internal: true}

volumes:
  postgres:
  agent:
