name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write
  packages: write

jobs:
  release:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          # The upgrade tests build an earlier release.
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Check that the tag is the version in Cargo.toml
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - name: Test
        run: .ci/run
      - name: Build
        run: make build package
      - name: Publish the image
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          .tools/bin/crane auth login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          make publish REGISTRY="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}"
      - name: Publish the module
        env:
          GH_TOKEN: ${{ github.token }}
        run: >
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes
          dist/tidegate.wasm dist/tidegate.wasm.sha256 docs/tidegate.schema.json
          dist/libtidegate.so dist/libtidegate.so.sha256
          "dist/tidegate#tidegate (Linux x86-64)"
