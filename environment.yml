# Libraries that ./dev installs into .deps/env when micromamba, mamba or conda is present.
name: dp
channels:
  - conda-forge
dependencies:
  - benchmark
  - catch2 3.*
  - ccache
  - cli11
  - cuda-nvml-dev
  - dlpack
  - ms-gsl
  - ninja
  - nlohmann_json
