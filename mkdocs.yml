site_name: tensorlift
site_description: Load safetensors checkpoints onto a GPU as fast as the hardware allows
site_dir: build/site
use_directory_urls: false # So the site also works when opened from disk.

nav:
  - Home: README.md
  - quickstart.md
  - Guides:
      - Integrations: integrations.md
      - migrating.md
      - models.md
      - saving.md
      - training.md
      - deltas.md
      - offload.md
      - packing.md
      - remote.md
      - distributed.md
      - Examples: examples/README.md
  - Reference:
      - api.md
      - cli.md
      - delta-format.md
      - performance.md
      - guarantees.md
      - SECURITY.md
      - CHANGELOG.md
  - Development:
      - architecture.md
      - contributing.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

hooks: [.ci/mkdocs_hook.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
