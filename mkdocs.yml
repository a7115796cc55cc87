site_name: art-flat
site_dir: build/site
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Start here:
      - index.md
      - install.md
  - Guides:
      - harden.md
      - images.md
      - tables.md
      - choosing-eps.md
      - evaluation.md
      - robustbench.md
      - compare.md
  - In your own code:
      - python.md
      - own-loop.md
      - migration.md
  - Look it up:
      - methods.md
      - guard.md
      - data.md
      - recipes.md
      - runs.md
      - performance.md
      - api.md
  - Working on art-flat:
      - architecture.md
      - contributing.md
validation:
  omitted_files: warn
  anchors: warn
hooks:
  - docs/hooks.py
exclude_docs: |
  hooks.py
  __pycache__/
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            docstring_options:
              warnings: false  # The fields of settings classes are documented as the keywords that they are.
            extensions: [unpack_typeddict]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
            show_signature_annotations: true
            separate_signature: true
