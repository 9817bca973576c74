from langcode.jupyter import AsyncJupyter


async def describe_variables(jupyter: AsyncJupyter, hidden: set[str]) -> str:
    return ""
