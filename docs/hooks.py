"""An MkDocs hook that gives the site the same layout as the repository.

A relative link then works both on a git host and in the site, even if it leads out of docs/. The strict build also
checks the links of the READMEs, and the scripts and records in docs/ stay out of the site.
"""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PUBLISHED = ("README.md", "CONTRIBUTING.md", "LICENSE", "docs/**/*.md", "docs/**/*.svg", "plugins/*/README.md")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Keeps the theme's files, and replaces those that MkDocs found in docs/ with the `PUBLISHED` ones."""
    theme = [each for each in files if each.src_dir != config.docs_dir]
    paths = (path.relative_to(ROOT).as_posix() for pattern in PUBLISHED for path in sorted(ROOT.glob(pattern)))
    return Files([*theme, *(File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths)])
