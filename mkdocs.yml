# `mkdocs serve` shows the manual, and `mkdocs build` writes it to build/site.
site_name: advmimo
site_description: How much input error breaks a neural network in a radio system, and what a defence costs
site_dir: build/site
strict: true
use_directory_urls: false
watch: [python, README.md, CHANGELOG.md, CONTRIBUTING.md]

nav:
  - Home: index.md
  - Start here:
      - quickstart.md
      - choosing.md
      - glossary.md
  - Tutorials:
      - tutorials/power.md
      - tutorials/over_the_air.md
      - tutorials/own_network.md
  - Attack, prove, defend:
      - threats.md
      - attacks.md
      - certificates.md
      - smoothing.md
      - defenses.md
      - privacy.md
  - The radio tasks:
      - power.md
      - power-data.md
      - beam.md
      - beam-data.md
  - Your own network:
      - classify.md
      - data.md
      - training.md
      - own.md
      - networks.md
      - notebooks.md
  - Studies:
      - sweeps.md
      - reports.md
      - results.md
      - performance.md
  - Reference:
      - commands.md
      - api.md
      # docs/site/reference.py writes a page for each package that is named here.
      - reference/advmimo.md
      - reference/advmimo.attacks.md
      - reference/advmimo.objectives.md
      - reference/advmimo.threats.md
      - reference/advmimo.certify.md
      - reference/advmimo.training.md
      - reference/advmimo.defenses.md
      - reference/advmimo.experiments.md
      - reference/advmimo.report.md
      - reference/advmimo.results.md
      - reference/advmimo.tasks.md
      - reference/advmimo.tasks.power.md
      - reference/advmimo.tasks.beam.md
      - reference/advmimo.tasks.classify.md
      - reference/advmimo.tasks.regress.md
      - reference/advmimo.tasks.protocol.md
      - reference/advmimo.io.md
      - reference/advmimo.backends.md
      - reference/advmimo.errors.md
  - The project:
      - changelog.md
      - contributing.md
      - extending.md
      - architecture.md

not_in_nav: /source/
exclude_docs: |
  /site/*.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# The pages ask nothing of a network. Web fonts, `repo_url` and the offline plugin each would.
theme:
  name: material
  font: false
  icon:
    logo: material/antenna
  features: [content.code.copy, navigation.footer, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra:
  generator: false
extra_css: [site/manual.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The same anchors as on a Git host.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

hooks:
  - docs/site/notebooks.py
  - docs/site/reference.py
  - docs/site/repository.py

plugins:
  - search:
      separator: '[\s\-.,:()\[\]=]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            extensions: [docs/site/declarations.py]
            docstring_section_style: list
            # The tests hold docstrings to their signatures, `**options` included.
            docstring_options: {returns_multiple_items: false, warn_unknown_params: false, warn_missing_types: false}
            filters: ["!^_", "^__(call|getitem)__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true
            line_length: 76
