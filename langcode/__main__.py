"""`python -m langcode`."""

from langcode.frontends.cli import main

main()
