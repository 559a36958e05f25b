# On a GPU:  GATEWAY_API_KEY=… docker compose up
# On a CPU:  GATEWAY_API_KEY=… docker compose up gateway-cpu

x-gateway: &gateway
  build: .
  init: true
  restart: on-failure:3
  ports:
    - "${GATEWAY_PORT:-8000}:8000"
  volumes:
    - ./adapters:/app/adapters:ro
    - cache:/cache
    - state:/state

x-environment: &environment
  GATEWAY_API_KEY: "${GATEWAY_API_KEY:?set it to the key that clients must send}"
  HF_TOKEN: "${HF_TOKEN:-}"
  GATEWAY_QUANTIZE: "${GATEWAY_QUANTIZE:-}"

services:
  gateway:
    <<: *gateway
    environment:
      <<: *environment
      GATEWAY_DEVICE: auto
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  gateway-cpu:
    <<: *gateway
    profiles: [cpu]
    environment:
      <<: *environment
      GATEWAY_DEVICE: cpu

volumes:
  cache:
  state:
