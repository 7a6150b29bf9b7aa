site_name: nncov
strict: true
site_description: Find where a neural network fails and what its test set lacks.
use_directory_urls: false # The built site then opens from disk, without a server.
theme:
  name: material
  font: false # Fonts would be fetched from another host.
  features: [navigation.tabs, navigation.footer, content.code.copy]
extra_css: [style.css]
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}} # These anchors are GitHub's too.
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true # Signatures and their descriptions are assembled at import, from the declared options.
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            extensions: [docs/examples_as_code.py]
            show_source: false
            show_root_toc_entry: false
            show_signature: false
nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first-check.md
      - tutorials/failure-to-fix.md
  - How-to:
      - how-to/check.md
      - how-to/test-set-health.md
      - how-to/choosing-inputs.md
      - how-to/ci.md
      - how-to/fuzzing.md
      - how-to/sweep.md
      - how-to/attacks.md
      - how-to/training.md
      - how-to/recording.md
      - how-to/runs.md
      - how-to/cluster.md
      - how-to/deployed.md
      - how-to/text-and-tables.md
      - how-to/adding-a-criterion.md
      - how-to/audit.md
      - how-to/studies.md
      - how-to/correlate.md
      - how-to/coming-from.md
  - Tasks:
      - tasks/index.md
      - tasks/multilabel.md
      - tasks/regression.md
      - tasks/detection.md
      - tasks/segmentation.md
      - tasks/generation.md
      - tasks/transcription.md
      - tasks/tokens.md
      - tasks/own-task.md
  - Reference:
      - reference/api.md
      - reference/functions.md
      - reference/options.md
      - reference/criteria.md
      - reference/fuzzing.md
      - reference/mutators.md
      - reference/attacks.md
      - reference/models.md
      - reference/data.md
      - reference/devices.md
      - reference/assumptions.md
      - reference/warnings.md
      - reference/limits.md
      - reference/stored-formats.md
      - reference/reports.md
      - reference/json.md
  - Explanation:
      - explanation/check-method.md
      - explanation/check-benchmarks.md
      - explanation/choosing-a-criterion.md
      - explanation/ranking-benchmarks.md
      - explanation/fuzzing-causes.md
      - explanation/fuzzing-benchmarks.md
      - explanation/guidance.md
      - explanation/attack-benchmarks.md
      - explanation/performance.md
      - explanation/nlc-experiments.md
      - explanation/coverage-and-robustness.md
      - explanation/depth.md
      - explanation/architecture.md
