site_name: stepsignal
site_dir: build/site
strict: true
use_directory_urls: false  # so that it can be read from the disk
hooks: [scripts/site_pages.py]
not_in_nav: /files/
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: []
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - how-it-works.md
  - Guides:
      - recording.md
      - saving.md
      - steering.md
      - viewing.md
      - processes.md
      - extending.md
      - moving.md
  - Frameworks:
      - pytorch.md
      - tensorflow.md
      - mindspore-chainer-jax.md
  - limits.md
  - Reference:
      - Public names: reference.md
      - stepsignal: api/stepsignal.md
      - adapters: api/stepsignal.adapters.md
      - adapters.ascend: api/stepsignal.adapters.ascend.md
      - adapters.chainer: api/stepsignal.adapters.chainer.md
      - adapters.jax: api/stepsignal.adapters.jax.md
      - adapters.keras: api/stepsignal.adapters.keras.md
      - adapters.lightning: api/stepsignal.adapters.lightning.md
      - adapters.mindspore: api/stepsignal.adapters.mindspore.md
      - adapters.mpi: api/stepsignal.adapters.mpi.md
      - adapters.tensorflow: api/stepsignal.adapters.tensorflow.md
      - adapters.torch: api/stepsignal.adapters.torch.md
      - adapters.transformers: api/stepsignal.adapters.transformers.md
      - testing: api/stepsignal.testing.md
      - formats.md
      - performance.md
      - changelog.md
  - For maintainers:
      - architecture.md
      - contributing.md
