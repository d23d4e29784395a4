site_name: jaxssm
theme: readthedocs
nav:
  - index.md
  - models.md
  - fitting.md
  - data.md
  - numerics.md
  - performance.md
  - scaling.md
  - extending.md
  - architecture.md
  - migrating.md
  - api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            inherited_members: true
            filters: ["!^_"]
            docstring_options:
              warnings: false
