site_name: AITune
site_description: A PyTorch inference tuner
strict: true

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

nav:
  - index.md
  - By task: [embeddings.md, language-models.md, speech.md, diffusion.md, vision.md, pipelines.md]
  - In production: [serving.md, batching.md, deploying.md, observability.md]
  - Tuning: [tuning.md, quality.md, large-models.md, strategies.md, backends.md, just-in-time.md, inspection.md]
  - Extending: [plugins.md, kernels.md, architecture.md]
  - Look-up: [promises.md, benchmarks.md, troubleshooting.md, migrating.md, reference.md]

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - toc:
      permalink: true
      toc_depth: 3
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [aitune-core/src, aitune-strategies/src]
          options:
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            docstring_options:
              warn_missing_types: false
