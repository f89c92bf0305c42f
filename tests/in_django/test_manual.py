"""Makes a project of the code in docs/guides/django.md, and runs the page's own tests in it."""

from tests.docs.pages import MANUAL

URLS = """
from django.urls import path
from shop.views import sign_up
urlpatterns = [path("sign-up", sign_up)]
"""


def test_the_pages_project_passes_its_tests(site, tmp_path):
    site.use(f"sqlite:///{tmp_path}/site.db").set("INSTALLED_APPS = ['shop']; del NEXJOB, TASKS")
    for name in ("jobs", "tasks"):
        (site.folder / f"shop/{name}.py").unlink()
    (site.folder / "shop/urls.py").write_text(URLS)
    for block in MANUAL["django"].blocks("python django"):
        with (site.folder / block.text.split()[1]).open("a") as file:
            file.write(block.text)

    assert "2 passed" in site.python("-m", "pytest", "shop/tests.py")
