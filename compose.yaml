# Two service instances that share one Redis. Usage: BIDSHADE_API_KEY=... docker compose up --build
x-bidder: &bidder
  build: .
  command: serve --host 0.0.0.0 --state redis://redis:6379
  environment:
    BIDSHADE_API_KEY: ${BIDSHADE_API_KEY:?set BIDSHADE_API_KEY to a secret of your own}
  depends_on:
    redis:
      condition: service_healthy
  restart: unless-stopped
  stop_grace_period: 30s

services:
  redis:
    image: redis:7
    command: redis-server --appendonly yes --appendfsync always --maxmemory-policy noeviction
    volumes: [redis:/data]
    healthcheck:
      test: redis-cli ping | grep -q PONG
      interval: 2s
      retries: 30
    restart: unless-stopped

  # Each instance has a separate volume, because a spool belongs to one process and must survive its restarts.
  bidder-1:
    <<: *bidder
    ports: ["127.0.0.1:8001:8000"]
    volumes: [bidder-1:/data]
  bidder-2:
    <<: *bidder
    ports: ["127.0.0.1:8002:8000"]
    volumes: [bidder-2:/data]

volumes:
  redis:
  bidder-1:
  bidder-2:
