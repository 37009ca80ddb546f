site_name: jaxel
site_description: Empirical likelihood and the likelihood-weighted estimator, on JAX
strict: true
use_directory_urls: false  # So that site/index.html can be browsed from disk.
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Getting started: index.md
  - What to choose: choosing.md
  - Topics:
      - Models: models.md
      - Estimates, tests and intervals: fit.md
      - Calibration: calibration.md
      - Posteriors: bayes.md
      - Censored data and densities: npmle.md
      - The likelihood-weighted estimator: weighted.md
      - Solving: solve.md
      - Pictures: plots.md
      - Inside JAX code: jax.md
  - Files and studies:
      - Command line and files: cli.md
      - Studies: studies.md
      - GPUs and clusters: clusters.md
      - The literature, redrawn: literature.md
  - Reference:
      - Coming from R or statsmodels: migrating.md
      - Performance: performance.md
      - Limits: limits.md
      - API: api.md
      - Architecture: architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The default fonts come from the network.
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
