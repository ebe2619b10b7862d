site_name: jaxreduce
site_dir: build/site
theme: readthedocs
strict: true
validation:
  anchors: warn
  omitted_files: warn

nav:
  - index.md
  - installing.md
  - Guide:
      - guide/models.md
      - guide/science.md
      - guide/likelihoods.md
      - guide/solvers.md
      - guide/streams.md
      - guide/statistics.md
  - Reference:
      - functions.md
      - reference.md
      - promises.md
      - proofs.md
      - elementwise.md
      - performance.md
      - sharding.md
      - export.md
  - CHANGELOG.md
  - faq.md
  - glossary.md
  - architecture.md

markdown_extensions: [admonition]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # The docstrings are completed when the package is imported.
            force_inspection: true
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, returns_multiple_items: false, returns_named_value: false }
            show_signature_annotations: false
            show_source: false
            filters: ["!^_"]
