site_name: Kernwerk
site_description: A plugin framework for kernel methods on PyTorch, Lightning and Hydra

theme:
  name: material
  font: false # No requests to a font server.
  features: [content.code.copy, navigation.sections, search.highlight]

extra_css: [style.css]

nav:
  - Start: index.md
  - Guides:
      - covariate-shift.md
      - hsic.md
      - matrix-kernels.md
      - granger.md
  - Framework:
      - data.md
      - training.md
      - command-line.md
      - runs.md
      - devices.md
      - plugins.md
  - Reference:
      - methods.md
      - results.md
      - api.md

# Under --strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [framework, plugins]
          options:
            docstring_style: google
            filters: public # What __all__ lists, and members without an underscore.
            inherited_members: [fit, predict, predict_interval, predict_quantiles, sample]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
