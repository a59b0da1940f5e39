# `nox -s docs` builds this. Paths are the repository's own: see hooks.py.
site_name: snugfit
docs_dir: ../docs
site_dir: ../site
strict: true
hooks: [hooks.py]
plugins: [search]
watch: [../README.md]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: |
  /kernels/
  /packages/
  /plugins/

nav:
  - Home: README.md
  - Recipes:
      - docs/recipes/llm.md
      - docs/recipes/long-context.md
      - docs/recipes/pipelines.md
      - docs/recipes/proteins.md
      - docs/recipes/segmentation.md
      - docs/recipes/lightning-accelerate.md
      - docs/recipes/several-gpus.md
  - Concepts:
      - docs/alternatives.md
      - docs/fit.md
      - docs/training.md
      - docs/sizes.md
      - docs/graph-breaks.md
      - docs/offload.md
      - docs/sharding.md
  - Tools:
      - docs/command.md
      - docs/report.md
      - docs/monitor.md
      - docs/checkpoints.md
      - docs/lazy-init.md
  - Reference:
      - docs/api.md
      - docs/troubleshooting.md
      - docs/limits.md
      - docs/libraries.md
      - docs/models.md
      - docs/benchmarks.md
      - docs/colossalai.md
  - Extending snugfit:
      - docs/plugins.md
      - docs/architecture.md
      - docs/CONTRIBUTING.md
