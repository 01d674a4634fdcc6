site_name: pmjoint
theme: readthedocs
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            heading_level: 2
            members_order: source
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
nav:
  - index.md
  - data.md
  - models.md
  - histories.md
  - structures.md
  - age.md
  - likelihood.md
  - fitting.md
  - priors.md
  - pymc.md
  - checking.md
  - prediction.md
  - assumptions.md
  - trial.md
  - answer-methods.md
  - saving.md
  - from-r.md
  - limits.md
  - benchmarks.md
  - api.md
  - architecture.md
