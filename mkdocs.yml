site_name: dethost
site_description: Deterministic multi-host data loading for JAX
theme: readthedocs
exclude_docs: "*.py"
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - language-models.md
  - object-storage.md
  - speech.md
  - How to:
      - install.md
      - jax.md
      - trainers.md
      - sources.md
      - preparing.md
      - bucketing.md
      - recipes.md
      - workers.md
      - shuffles.md
      - host-shares.md
      - verify-in-ci.md
      - troubleshooting.md
  - Look up:
      - glossary.md
      - guarantees.md
      - commands.md
      - reference.md
      - formats.md
      - performance.md
      - comparison.md
      - architecture.md
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/fence_doctests.py]
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
