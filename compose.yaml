# A bootstrap node and three peers that train examples/quickstart.py:
#   export COVEY_SECRET=$(python3 -c "import secrets; print(secrets.token_hex())")
#   docker compose up --build
# Stop a peer, or add some with `docker compose up --scale peer=5`, and the others go on.
x-covey: &covey
  build: .
  init: true
  environment:
    COVEY_SECRET: ${COVEY_SECRET:?set it to at least 16 random characters}

services:
  bootstrap:
    <<: *covey
    command: covey dht --host_maddrs 0.0.0.0:31337

  peer:
    <<: *covey
    command: python /covey/examples/quickstart.py bootstrap:31337
    depends_on: [bootstrap]
    restart: on-failure  # The bootstrap node may not be listening yet.
    deploy:
      replicas: 3
