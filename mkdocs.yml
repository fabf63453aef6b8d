site_name: bmc_pymc
site_dir: build/site
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.snippets:
      check_paths: true
hooks:
  - scripts/notebook_pages.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            show_source: false
            separate_signature: true
            show_root_toc_entry: false
            filters: ["!^_"]
nav:
  - index.md
  - Calibrating:
      - models.md
      - populations.md
      - observations.md
      - simulators.md
      - odes.md
      - external.md
      - discrepancy.md
      - nuisance.md
      - campaigns.md
      - emulators.md
      - sampling.md
      - slow_simulators.md
  - Deciding:
      - checks.md
      - validation.md
      - results.md
      - margins.md
      - next_experiment.md
  - Notebooks:
      - notebooks/first_calibration.md
      - notebooks/aleatory_and_epistemic.md
      - notebooks/margin_95_95.md
      - notebooks/life_tests.md
      - notebooks/theophylline.md
      - notebooks/hierarchical_ode.md
      - notebooks/simple_machine.md
      - notebooks/slow_simulator.md
      - notebooks/calculix.md
      - notebooks/tantalum.md
  - Reference:
      - mathematics.md
      - coming_from.md
      - files.md
      - limits.md
      - api.md
      - measurements.md
      - tantalum.md
      - wave_code.md
      - development.md
      - backend.md
      - glossary.md
