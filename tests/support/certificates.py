import subprocess


def certificates(folder, key_usage=True):
    """A CA, and a server's and a client's certificates from it. The folder names the client."""
    folder.mkdir()
    for name in ("ca", "server", "client"):
        subject = folder.name if name == "client" else name
        words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        words += f" -subj /CN={subject} -keyout {name}.key -out {name}.crt"
        if name != "ca":
            words += " -CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1"
            words += " -addext basicConstraints=CA:FALSE"
        elif key_usage:
            words += " -addext keyUsage=keyCertSign"
        subprocess.run(words.split(), cwd=folder, check=True, capture_output=True)
    return folder
