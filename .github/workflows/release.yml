# The steps are in .ci/release, so that they can be run by hand.
name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions: {}

env:
  IMAGE: ghcr.io/${{ github.repository }}

jobs:
  archive:
    strategy:
      matrix:
        include:
          # Debian 12, because a binary that is linked on the runner's own system needs a newer glibc.
          - runner: ubuntu-24.04
            container: rust:1-bookworm
          - runner: ubuntu-24.04-arm
            container: rust:1-bookworm
          - runner: macos-26
          - runner: macos-26-intel
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: .ci/release archive "$GITHUB_REF_NAME"
      - uses: actions/upload-artifact@v7
        with:
          name: archive-${{ matrix.runner }}
          path: dist/
          if-no-files-found: error

  image:
    needs: archive
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 15
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          name: archive-${{ matrix.runner }}
          path: dist
      - run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        env:
          GH_TOKEN: ${{ github.token }}
      - run: .ci/release image "$GITHUB_REF_NAME" "$IMAGE"

  publish:
    needs: image
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          pattern: archive-*
          merge-multiple: true
          path: dist
      - run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        env:
          GH_TOKEN: ${{ github.token }}
      - run: .ci/release publish "$GITHUB_REF_NAME" "$IMAGE"
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
