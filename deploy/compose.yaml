# SOURCE=/mnt/nas/datasets TRAINER=my-trainer docker compose -f deploy/compose.yaml up
services:
  foreread:
    image: foreread:0.1.0
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [mount, /source, /data/nas, --allow-other, --read-only]
    environment:
      FOREREAD_CACHE_DIR: /cache/foreread
      FOREREAD_CACHE_SIZE: ${CACHE_SIZE:-50GiB}
    volumes:
      - ${SOURCE:?set SOURCE to the dataset on the NAS}:/source:ro
      # The mount point's parent: a bind of the mount point itself would stay dead after a restart.
      - ${SHARE:-/mnt/foreread}:/data:rshared
      - cache:/cache
    devices:
      - /dev/fuse:/dev/fuse
    cap_drop: [ALL]
    # SYS_ADMIN mounts. The other two let it read the source as the user who asked.
    cap_add: [SYS_ADMIN, SETUID, SETGID]
    # Docker's AppArmor profile forbids every mount.
    security_opt: ["apparmor=unconfined"]
    # Tells the loader's workers apart. A trainer that joined this container's pids would die with it.
    pid: host
    network_mode: none
    read_only: true
    restart: unless-stopped
    stop_grace_period: 1m
    healthcheck:
      test: [CMD, foreread, status, /data/nas]
      interval: 5s
      timeout: 15s
      start_period: 1m

  trainer:
    image: ${TRAINER:?set TRAINER to your training image}
    command: [python, train.py, --data, /data/nas]
    user: "1000:1000"
    cap_drop: [ALL]
    shm_size: 2gb
    volumes:
      - ${SHARE:-/mnt/foreread}:/data:rslave
    depends_on:
      foreread:
        condition: service_healthy

volumes:
  cache:
