# A tag such as v0.1.0 publishes wheels, archives and an image. A manual run only builds and tries them.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - {arch: x86_64, runner: ubuntu-24.04}
          - {arch: aarch64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.arch }}
          rust-toolchain: "1.95.0"
          # glibc 2.28 is that of RHEL 8, which many clusters run.
          manylinux: "2_28"
          args: --release --out wheels
      - name: Install the wheel, and run the demo
        run: |
          sudo apt-get update -qq && sudo apt-get install -y -qq fuse3
          python3 -m venv "$RUNNER_TEMP/env"
          "$RUNNER_TEMP/env/bin/pip" install --no-index wheels/*.whl
          "$RUNNER_TEMP/env/bin/python" -c 'import foreread'
          "$RUNNER_TEMP/env/bin/foreread" demo
      - name: Check the tag against the version
        if: github.ref_type == 'tag'
        run: test "$("$RUNNER_TEMP/env/bin/foreread" --version)" = "foreread ${GITHUB_REF_NAME#v}"
      - name: Pack the wheel's binary
        run: deploy/pack "$RUNNER_TEMP/env/bin/foreread" dist && cp wheels/*.whl dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: dist

  publish:
    if: github.event_name == 'push'
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - uses: docker/setup-buildx-action@v3
      # The binaries stand in for the Dockerfile's build stage, so nothing is emulated.
      - name: Push the image
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          for pair in x86_64:amd64 aarch64:arm64; do
            arch=${pair%:*} platform=${pair#*:}
            mkdir -p "$arch/out"
            tar -xf dist/*-"$arch"-linux.tar.gz -C "$arch/out" --strip-components 2 --wildcards '*/bin/foreread'
            docker buildx build --file deploy/Dockerfile --build-context "build=$arch" \
              --platform "linux/$platform" --tag "$image-$platform" --push .
          done
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
      - name: Make the release
        run: |
          (cd dist && sha256sum -- *.whl *.tar.gz >SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
