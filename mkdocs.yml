site_name: core
site_description: An LLM inference server that negotiates its backends before any weights load
use_directory_urls: false  # So that site/index.html opens without a web server.
hooks: [docs/hooks.py]  # It makes the paths in `nav` relative to the repository's root.
watch: [README.md, CONTRIBUTING.md, core/api]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - sane_lists
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # The anchors that GitHub makes.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Home: README.md
  - Getting started:
      - docs/getting-started/installing.md
      - docs/getting-started/quickstart.md
      - docs/getting-started/moving-from-sglang.md
      - docs/getting-started/upgrading.md
  - Guides for operators:
      - docs/operators/planning.md
      - docs/operators/sizing.md
      - docs/operators/backends.md
      - docs/operators/models.md
      - docs/operators/fallback.md
      - docs/operators/chat.md
      - docs/operators/agents.md
      - docs/operators/speculation.md
      - docs/operators/lora.md
      - docs/operators/embeddings.md
      - docs/operators/host-tier.md
      - docs/operators/deterministic.md
      - docs/operators/rollouts.md
      - docs/operators/parallelism.md
      - docs/operators/pipeline.md
      - docs/operators/disaggregation.md
      - docs/operators/scaling.md
      - docs/operators/production.md
      - docs/operators/deploying.md
      - docs/operators/tuning.md
  - Guides for plugin authors:
      - docs/plugin-authors/writing-a-plugin.md
      - docs/plugin-authors/declaring.md
      - docs/plugin-authors/recurrent-layers.md
      - docs/plugin-authors/lora.md
      - docs/plugin-authors/transfer-backends.md
      - docs/plugin-authors/dispatch.md
      - docs/plugin-authors/adding-a-family.md
      - docs/plugin-authors/adding-a-format.md
      - docs/plugin-authors/adding-a-chat-format.md
      - docs/plugin-authors/verifying.md
      - docs/plugin-authors/testing.md
      - docs/plugin-authors/limits.md
  - Reference:
      - docs/reference/glossary.md
      - Command line: docs/reference/command-line.md
      - docs/reference/sglang-flags.md
      - docs/reference/http-api.md
      - docs/reference/file-formats.md
      - Python API:
          - docs/reference/api/engine.md
          - docs/reference/api/plugins.md
          - docs/reference/api/models.md
          - docs/reference/api/kernels.md
          - docs/reference/api/testing.md
      - Support tables: docs/reference/support.md
      - docs/reference/transformers-models.md
      - Verified claims: docs/reference/verified.md
      - docs/reference/performance.md
      - docs/reference/untried.md
      - Bundled plugins:
          - plugins/attn_dsv4/README.md
          - plugins/attn_fa3/README.md
          - plugins/attn_flashinfer/README.md
          - plugins/attn_nsa/README.md
          - plugins/kv_nixl/README.md
          - plugins/minimax_m3/README.md
          - plugins/deep_gemm/README.md
          - plugins/deepseek_v4/README.md
          - plugins/moe_cutlass/README.md
          - plugins/moe_flashinfer_trtllm/README.md
          - plugins/quant_cutlass/README.md
          - plugins/quant_int4/README.md
          - plugins/spec_dflash/README.md
          - plugins/spec_eagle/README.md
  - Notes for contributors:
      - CONTRIBUTING.md
      - docs/contributing/code-map.md
      - docs/contributing/architecture.md
      - docs/contributing/testing.md
      - docs/contributing/benchmarks.md
      - docs/contributing/compatibility.md
