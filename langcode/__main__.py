"""`python -m langcode`."""

from langcode.frontends._cli import main

main()
