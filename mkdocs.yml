site_name: Kernwerk
site_description: A plugin framework for kernel methods on PyTorch, Lightning and Hydra

theme:
  name: material
  font: false # No requests to a font server.
  features: [content.code.copy, navigation.sections, search.highlight]

nav:
  - Home: index.md
  - Guides:
      - Train under covariate shift: guides/covariate-shift.md
      - Predict several outputs: guides/multi-output.md
      - Find a Granger graph: guides/granger-graph.md
      - training.md
      - plugin-tutorial.md
  - Reference:
      - command-line.md
      - data.md
      - tables.md
      - held-out-rows.md
      - models.md
      - hsic.md
      - covariate-shift.md
      - adapting.md
      - matrix-kernels.md
      - vector-fields.md
      - granger.md
      - intervals.md
      - runs.md
      - loggers.md
      - sweeps.md
      - devices.md
      - gpu.md
      - plugins.md
      - api.md
      - glossary.md
  - Background:
      - methods.md
      - results.md
      - architecture.md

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
