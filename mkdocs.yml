site_name: jaxsim
site_description: Thousands of exact stochastic replicates at once, with JAX
use_directory_urls: false  # The pages then open without a server, though search needs one.
exclude_docs: |
  figures.py

theme:
  name: material
  font: false  # Web fonts would need an outside host.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
extra:
  generator: false
extra_css:
  - style.css

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            inherited_members: true
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Moving from another simulator: migrating.md
  - Simulating:
      - networks.md
      - sbml.md
      - delays.md
      - single-cells.md
      - lattice.md
      - lattice-fields.md
      - lattice-continuous.md
      - lattice-tracks.md
      - sweeps.md
      - results.md
  - Solving and fitting:
      - dde.md
      - steady-states.md
      - dosing.md
      - gradients.md
      - fitting.md
      - populations.md
      - petab.md
      - stochastic-fits.md
      - tables.md
  - Scaling up:
      - scaling.md
      - leaping.md
      - gpu.md
      - performance.md
  - Checking:
      - references.md
      - validation.md
      - stepping.md
  - Reference:
      - command-line.md
      - semantics.md
      - formats.md
      - statistics.md
      - internals.md
  - API:
      - All names: api.md
      - api-models.md
      - api-running.md
      - api-results.md
      - api-lattice.md
      - api-validation.md
