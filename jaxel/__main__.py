from jaxel.cli.main import app

app(prog_name="jaxel")
