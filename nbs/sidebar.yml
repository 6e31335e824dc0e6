website:
  sidebar:
    contents:
      - index.ipynb
      - section: Get started
        contents:
          - tutorials/00_install.ipynb
          - tutorials/00_walkthrough.ipynb
          - tutorials/00_xrays.ipynb
      - section: Swap and compare heads
        contents:
          - tutorials/01_heads.ipynb
          - tutorials/01_learner.ipynb
          - tutorials/01_own_head.ipynb
          - tutorials/03_comparing.ipynb
          - tutorials/05_analysis.ipynb
          - tutorials/12_evidence.ipynb
      - section: Load your images
        contents:
          - tutorials/02_data.ipynb
          - tutorials/02_formats.ipynb
      - section: Get a good model
        contents:
          - tutorials/03_choosing.ipynb
          - tutorials/07_backbones.ipynb
          - tutorials/04_fine_tuning.ipynb
          - tutorials/06_patients.ipynb
          - tutorials/06_volumes.ipynb
          - tutorials/06_segmentation.ipynb
      - section: Check it and use it
        contents:
          - tutorials/03_evaluating.ipynb
          - tutorials/03_reviewer.ipynb
          - tutorials/03_trusting.ipynb
          - tutorials/09_widgets.ipynb
          - tutorials/08_pytorch.ipynb
      - section: Look something up
        contents:
          - tutorials/14_reference.ipynb
          - tutorials/11_errors.ipynb
          - tutorials/10_speed.ipynb
          - tutorials/10_limits.ipynb
          - tutorials/15_measurements.ipynb
      - section: Internals
        contents:
          - tutorials/13_contributing.ipynb
          - api/99_init.ipynb
          - api/90_cli.ipynb
          - api/01_recipes.ipynb
          - section: Heads
            contents: api/heads/*.ipynb
          - section: Models
            contents: api/models/*.ipynb
          - section: Tasks
            contents: api/tasks/*.ipynb
          - section: Formats
            contents: api/formats/*.ipynb
          - section: Sources
            contents: api/sources/*.ipynb
          - section: Data
            contents: api/data/*.ipynb
          - section: Training
            contents: api/training/*.ipynb
          - section: Evaluation
            contents: api/evaluation/*.ipynb
          - section: Analysis
            contents: api/analysis/*.ipynb
          - section: Studies
            contents: api/study/*.ipynb
          - section: The paper
            contents: api/paper/*.ipynb
          - section: Widgets
            contents: api/widgets/*.ipynb
          - section: Stored files of earlier releases
            contents: api/compat/*.ipynb
          - section: Helpers
            contents: api/utils/*.ipynb
          - api/02_plots.ipynb
